"""Packaging. configs/ installs as `longseq_configs`, so shipped names work anywhere."""

from pathlib import Path

from setuptools import find_packages, setup

# On jax 0.11.2, XLA segfaults while compiling a training step for several devices.
JAX_VERSIONS = ">=0.10.2,!=0.11.*"
# jax2onnx requires Orbax 0.11.36 or older. Every other install takes 0.12.13 or newer.
UNTESTED_ORBAX_VERSIONS = [f"0.11.{x}" for x in range(37, 41)] + [f"0.12.{x}" for x in range(13)]
# The export rewrites jax2onnx's graphs, so each minor release needs a run of the tests.
ONNX = ["jax2onnx>=0.20,<0.21", "onnx>=1.24", "onnxruntime>=1.32"]
PEERS = ["torch>=2.6", "transformers>=5.0"]

setup(
    name="longseq",
    version="0.1.0",
    description="Long-sequence pretraining and fine-tuning with sparse attention, in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["longseq", "longseq.*"]), "longseq_configs"],
    package_dir={"longseq": "longseq", "longseq_configs": "configs"},
    package_data={"longseq": ["py.typed"]},
    entry_points={"console_scripts": ["longseq = longseq.cli.main:run"]},
    install_requires=[
        f"jax{JAX_VERSIONS}",
        "absl-py>=2.1",
        "backports.zstd>=1.0; python_version < '3.14'",
        "chardet>=7.9",
        "etils[epath]>=1.13",
        "filelock>=3.15",
        "flax>=0.12.8; python_version < '3.12'",
        "flax>=0.12.13; python_version >= '3.12'",  # Earlier releases fail on jax 0.12.2.
        "fsspec>=2025.12",
        "gcsfs>=2025.1",
        "grain>=0.2.19",
        "huggingface-hub>=1.0",
        "importlib-resources",  # TFDS imports it without declaring it
        "jaxtyping>=0.3",
        "loky>=3.5",
        "matplotlib>=3.8",
        "ml-collections>=1.1",
        "numpy>=2.0",
        "openpyxl>=3.1",
        "optax>=0.2.9",
        f"orbax-checkpoint>=0.11.36,{','.join(f'!={x}' for x in UNTESTED_ORBAX_VERSIONS)}",
        "protobuf>=4",
        "pyarrow>=17",
        "regex>=2024.4",
        "rouge-score>=0.1.2",
        "safetensors>=0.5",
        "sentencepiece>=0.2.3",
        "tensorboardX>=2.6.4",
        "tensorflow-datasets>=4.9.10",
        "tokenizers>=0.22,<1",  # 1.0 has another API, which Transformers does not take either
        "tqdm>=4.66",
    ],
    extras_require={
        "cuda": [f"jax[cuda12]{JAX_VERSIONS}"],
        "tpu": [f"jax[tpu]{JAX_VERSIONS}"],
        "onnx": ONNX,
        "wandb": ["wandb>=0.33"],
        "mlflow": ["mlflow>=3.19"],
        "torch": ["torch>=2.6"],
        "dev": ["hypothesis", "mypy", "pandas", "psutil", "pytest", "pytest-xdist", "ruff", *PEERS],
    },
)
