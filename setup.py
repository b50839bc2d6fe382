"""Hands the native build to CMake. Everything else is in pyproject.toml."""

from setuptools import setup

setup(cmake_source_dir=".")
