"""A web service that launches Jobs in its tenants' namespaces. Start it with `uvicorn launcher:app`."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import prometheus_client
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from informer import (
    ApiError,
    Informer,
    InformerError,
    InformerFactory,
    NotFound,
    Object,
    SyncError,
    monitoring,
)

TENANTS = {"example.com/tenant": "true"}
OURS = {"app.kubernetes.io/managed-by": "job-launcher"}
IMAGE = "busybox:1.37"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with InformerFactory() as factory, factory.client:
        jobs = await factory.informer_async("jobs.batch", namespace_selector=TENANTS, label_selector=OURS)
        await factory.wait_for_sync_async()
        registry = prometheus_client.CollectorRegistry()
        registry.register(monitoring.collector(factory))
        yield {"factory": factory, "jobs": jobs, "registry": registry}


app = FastAPI(lifespan=lifespan)


class Launch(BaseModel):
    words: list[str]


async def jobs_of(tenant: str, request: Request) -> Informer:
    jobs: Informer = request.state.jobs
    if reason := jobs.skipped.get(tenant):
        raise HTTPException(503, reason)
    if tenant not in (jobs.namespaces or ()):
        raise HTTPException(404, "there is no such tenant")
    return jobs


Jobs = Annotated[Informer, Depends(jobs_of)]


def state_of(job: Object) -> str:
    ends = (end for end in ("Complete", "Failed") if (job.condition(end) or {}).get("status") == "True")
    return next(ends, "Running")


def summary(job: Object) -> dict[str, str]:
    return {"name": job.name, "state": state_of(job), "created": str(job.creation_timestamp)}


@app.post("/tenants/{tenant}/jobs")
async def launch(
    tenant: str,
    order: Launch,
    jobs: Jobs,
    request: Request,
    wait: Annotated[float, Query(ge=0, le=3600)] = 60,
) -> Response:
    """Answers when the Job has ended, or with 202 after `wait` seconds."""
    container = {"name": "echo", "image": IMAGE, "command": ["echo"], "args": order.words}
    body = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": "echo-", "namespace": tenant, "labels": OURS},
        "spec": {
            "ttlSecondsAfterFinished": 0,  # it is deleted as it ends, and wait_until still sees the end
            "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
        },
    }
    job = await request.state.factory.client.create_async(body, timeout=10)
    try:
        ended = await jobs.wait_until_async(job, lambda each: state_of(each) != "Running", wait)
    except NotFound:
        raise HTTPException(410, f"{job.name} went before it had ended") from None
    except SyncError:
        return JSONResponse(summary(job), 202)
    return JSONResponse(summary(ended))


@app.get("/tenants/{tenant}/jobs")
async def page(
    tenant: str, jobs: Jobs, after: str = "", limit: Annotated[int, Query(ge=1, le=500)] = 100
) -> dict[str, Any]:
    found = jobs.list(tenant, after=f"{tenant}/{after}", limit=limit)
    return {"jobs": [summary(job) for job in found], "next": found[-1].name if len(found) == limit else None}


@app.get("/tenants/{tenant}/events")
async def events(tenant: str, jobs: Jobs) -> StreamingResponse:
    """Server-sent events: a snapshot, and then each change."""

    async def lines() -> AsyncIterator[str]:
        with jobs.deltas(where=lambda job: job.namespace == tenant) as stream:
            snapshot = [summary(job) for job in sorted(await stream.snapshot_async())]
            yield f"event: snapshot\ndata: {json.dumps(snapshot)}\n\n"
            async for delta in stream:
                yield f"event: {delta.type.lower()}\ndata: {json.dumps(summary(delta.object))}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


@app.get("/readyz")
async def ready(request: Request) -> Response:
    problems = monitoring.problems(request.state.factory)
    return JSONResponse(problems, 503 if problems else 200)


@app.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.state.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@app.exception_handler(InformerError)
async def cluster_failed(request: Request, error: InformerError) -> Response:
    return JSONResponse({"detail": str(error)}, 502 if isinstance(error, ApiError) else 504)
