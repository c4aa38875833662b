# The linters of scripts/lint, from .venv, on the files of a commit. See CONTRIBUTING.md.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(pynorm/.*\.pyi?|tests/packaging/typed_calls\.py)$
        pass_filenames: false
      - id: cython-lint
        name: cython-lint
        entry: .venv/bin/cython-lint
        language: system
        files: \.(pyx|pxd|pxi)$
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(h|cpp|cu|cuh)$
