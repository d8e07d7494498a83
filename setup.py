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
    python_requires=">=3.11",
    packages=find_packages(include=["dist_msml*"]) + find_packages("kernels"),
    package_dir={"msml_kernels": "kernels/msml_kernels"},
    # dist_msml/recipes is a link to configs/, so that a recipe has one path, installed or not.
    package_data={
        "dist_msml": ["recipes/*.yaml", "reporting/*.html", "py.typed"],
        "msml_kernels": ["py.typed"],
    },
    install_requires=[
        "deepspeed>=0.20.4; platform_system == 'Linux'",
        "filelock",
        "jinja2",
        "matplotlib",
        "ninja",
        "numpy>=2",
        "pillow>=11",
        "pyarrow",
        "pydantic>=2.7",
        "pyyaml",
        "requests",
        "safetensors",
        "timm>=1.0.20",
        "torch>=2.11",
        "tqdm",
        "triton>=3.6; platform_system == 'Linux'",
        "wandb>=0.32",
        "webdataset>=1.0",
        "xxhash",
    ],
    extras_require={
        "dev": [
            "build",
            "geoopt",
            "higher",
            "hypothesis",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
            "types-requests",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["dist-msml = dist_msml.cli:main"]},
)
