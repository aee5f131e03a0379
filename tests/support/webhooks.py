"""A validating webhook for ConfigMaps, with which a test can delay a real server's writes."""

import json

from tests.support.scripted import inline


def webhook_for(operation, name, server, ca, **fields):
    """Return a configuration that sends each such operation on a ConfigMap to `server` for review."""
    hook = {
        "name": f"{name}.example.com",
        "clientConfig": {"url": server.url, "caBundle": inline(ca.cert_pem)},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["configmaps"]}
        ],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        **fields,
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    return {**kind, "metadata": {"name": name}, "webhooks": [hook]}


def allow(call):
    """Answer the AdmissionReview in `call` by allowing the request."""
    review = json.loads(call.body)
    review["response"] = {"uid": review.pop("request")["uid"], "allowed": True}
    call.reply(200, review, [("Content-Type", "application/json")])
