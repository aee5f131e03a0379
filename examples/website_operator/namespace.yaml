apiVersion: v1
kind: Namespace
metadata:
  name: website-operator
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: website-directory
  namespace: website-operator
