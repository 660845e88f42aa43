from tests import typechecker  # noqa: F401  # jaxtyping imports only the package.
