from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

MSK = ["aws-msk-iam-sasl-signer-python>=1.0.2"]
POSTGRES = ["psycopg[binary]>=3.1"]
REDIS = ["redis>=5"]
REGISTRY = ["confluent-kafka[protobuf]>=2.16.2"]
S3 = ["apache-beam[aws]"]
YAML = ["apache-beam[yaml]"]

setup(
    name="dedup-transforms",
    version="0.3.0",
    description="Make an at-least-once stream effectively once, on Apache Beam or without it",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["dedup_transforms*"]),
    package_data={"dedup_transforms": ["py.typed"]},
    install_requires=(HERE / "requirements.txt").read_text(encoding="utf-8").splitlines(),
    extras_require={
        "msk": MSK,
        "postgres": POSTGRES,
        "redis": REDIS,
        "registry": REGISTRY,
        "s3": S3,
        "yaml": YAML,
        "dev": [
            "build",
            "flask",
            "flask-cors",
            "hypothesis",
            "import-linter",
            "moto[s3]",
            "mypy",
            "pandas",
            "pytest",
            "pytest-xdist",
            "ruff",
            *MSK,
            *POSTGRES,
            *REDIS,
            *REGISTRY,
            "confluent-kafka[avro,json]",
            *S3,
            *YAML,
        ],
        "bench": ["duckdb", "pyspark"],
    },
    entry_points={"console_scripts": ["dedup-transforms = dedup_transforms.cli.main:main"]},
)
