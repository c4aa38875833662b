# Each part of scripts/lint runs when a commit touches a file of its kind.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: scripts/lint python
        language: script
        types_or: [python, pyi, markdown]
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: scripts/lint types
        language: script
        files: ^(pynorm/.*\.pyi?|tests/packaging/typed_calls\.py)$
        pass_filenames: false
      - id: cython-lint
        name: cython-lint
        entry: scripts/lint cython
        language: script
        files: \.(pyx|pxd|pxi)$
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: scripts/lint cpp
        language: script
        files: \.(h|cpp|cu|cuh)$
        pass_filenames: false
