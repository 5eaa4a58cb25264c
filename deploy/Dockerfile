# From the project's root: docker build --file deploy/Dockerfile --tag dedup-transforms .
FROM python:3.11-slim
WORKDIR /usr/src/dedup-transforms
COPY MANIFEST.in README.md pyproject.toml requirements.txt setup.py ./
COPY dedup_transforms dedup_transforms
RUN python -m pip install --no-cache-dir ".[postgres]"
USER 65534:65534
EXPOSE 9464
ENTRYPOINT ["dedup-transforms"]
CMD ["--help"]
