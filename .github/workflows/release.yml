# Untried: actionlint and cibuildwheel accept these settings, but the workflow has never run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
    steps:
      - uses: actions/checkout@v4
      # pyproject.toml has the versions of Python, and the audit and test of each wheel.
      - run: pipx run cibuildwheel --platform linux --output-dir dist
        env:
          TORCH: ${{ matrix.torch }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-torch-${{ matrix.torch }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # A package index takes no version with `+lazuli`, and the name there is the original's.
  attach:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [wheels, sdist]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
