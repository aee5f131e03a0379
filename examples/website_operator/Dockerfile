# From the repository's root: docker build -f examples/website_operator/Dockerfile -t website-operator:dev .
FROM python:3.13-slim
COPY pyproject.toml setup.cfg README.md LICENSE /src/
COPY informer /src/informer
RUN pip install --no-cache-dir '/src[metrics]'
COPY examples/website_operator/websites.py /
USER 65532
ENTRYPOINT ["python", "/websites.py"]
