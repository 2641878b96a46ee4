from ._compare import Case as Case
