"""The package version, which the build and the manifests read."""

__version__ = "0.3.0"
