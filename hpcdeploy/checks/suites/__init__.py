"""The checks. Each is one function under `@check`, in any module of this package."""
