"""Builds dist-msml: the trainer, the kernels and the recipes."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="dist-msml",
    version="0.1.0",
    description="Fast, distributed meta-learning for few-shot image classification",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.15",
    packages=find_packages(include=["dist_msml*"]) + find_packages("kernels"),
    package_dir={"msml_kernels": "kernels/msml_kernels"},
    # dist_msml/recipes is a link to configs/, so that a recipe has one path, installed or not.
    package_data={
        "dist_msml": ["recipes/*.yaml", "reporting/*.html", "py.typed"],
        "msml_kernels": ["py.typed"],
    },
    install_requires=[
        "aiohttp>=3.14.5",
        "chardet>=7.9.0",
        "deepspeed>=0.20.4; platform_system == 'Linux'",
        "filelock>=4.7.0",
        "fsspec>=2026.9.0",
        "imagecodecs>=2027.1.1",
        "jinja2>=3.1.6",
        "joblib>=1.6.0",
        "matplotlib>=3.11.2",
        "ninja>=1.13.2",
        "numpy>=2.6.0",
        "pillow>=13.1.0",
        "pyarrow>=27.0.0",
        "pydantic>=2.14.4",
        "pyyaml>=6.0.5",
        "safetensors>=0.8.0",
        "tenacity>=9.2.1",
        "timm>=1.1.0",
        "torch>=2.16.0",
        "tqdm>=4.70.2",
        "triton>=3.9.0; platform_system == 'Linux'",
        "wandb>=0.32.0",
        "webdataset>=1.0.2",
        "xxhash>=4.1.0",
    ],
    extras_require={
        "s3": ["s3fs>=2026.9.0"],
        "gs": ["gcsfs>=2026.12.0"],
        "dev": [
            "build>=1.6.1",
            "flask>=3.1.3",
            "flask-cors>=6.1.0",
            "geoopt>=0.5.1",
            "higher>=0.2.1",
            "hypothesis>=6.179.0",
            "moto[s3]>=5.2.7",
            "mypy>=2.5.0",
            "pytest>=9.2.0",
            "pytest-xdist>=3.9.0",
            "ruff>=0.17.8",
            "s3fs>=2026.9.0",
            "types-PyYAML>=6.0.12.20261230",
            "types-tqdm>=4.70.0.20270102",
        ],
    },
    entry_points={"console_scripts": ["dist-msml = dist_msml.cli:main"]},
)
