name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    env:
      # PyPI's PyTorch is a CUDA build of several GB.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # cibuildwheel runs the tests on each wheel; see pyproject.toml.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, platform: manylinux_x86_64 }
          - { os: ubuntu-24.04, platform: musllinux_x86_64 }
          - { os: ubuntu-24.04-arm, platform: manylinux_aarch64 }
          - { os: ubuntu-24.04-arm, platform: musllinux_aarch64 }
          - { os: macos-15, platform: macosx_arm64 }
          - { os: macos-15-intel, platform: macosx_x86_64 }
          - { os: windows-2025, platform: win_amd64 }
    runs-on: ${{ matrix.os }}
    env:
      # A release gets every Python, and any other change the oldest.
      CIBW_BUILD: ${{ github.ref_type == 'tag' && '{cp31[1-5],cp31[45]t}' || 'cp311' }}-${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel==4.*"
      - run: python -m cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.platform }}
          path: wheelhouse/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: [checks, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
          path: dist
      - run: pipx run build --sdist
      # A release that was made on GitHub's page exists already.
      - run: gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
      - run: gh release upload --clobber "$GITHUB_REF_NAME" dist/*
