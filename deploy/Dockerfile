# From the root of the repository: docker build -f deploy/Dockerfile -t rackward:0.2.0 .
FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/rackward
RUN /opt/rackward/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.12-slim
COPY --from=build /opt/rackward /opt/rackward
ENV PATH=/opt/rackward/bin:$PATH HOME=/tmp USER=rackward PYTHONUNBUFFERED=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["rackward"]
