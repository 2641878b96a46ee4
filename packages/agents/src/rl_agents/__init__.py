"""Train any agent through an OpenAI-compatible endpoint, and sample on other machines."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
