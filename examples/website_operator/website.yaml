apiVersion: example.com/v1
kind: Website
metadata:
  name: hello
  namespace: default
spec:
  host: hello.example.com
  html: <h1>Hello</h1>
