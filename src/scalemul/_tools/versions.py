"""The versions of the libraries that a command ran with."""

import importlib.metadata

import torch


def package_version(package: str = "scalemul") -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def library_versions(device: torch.device) -> dict[str, str]:
    versions = {"scalemul": package_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions["ROCm" if torch.version.hip else "CUDA"] = str(
            torch.version.hip or torch.version.cuda
        )
        versions["Triton"] = package_version("triton")
    return versions
