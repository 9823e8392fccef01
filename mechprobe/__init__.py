"""Find where in a language model a piece of knowledge is held, and where it is used.

`__init__.pyi` lists the public names. They load on first use, because importing torch and
TransformerLens takes seconds. Each one's example follows on from this one.

Example:
    import mechprobe as mp
    model = mp.load_model()
    (task,) = mp.read_tasks("passwords")
    result = mp.probe(model, task, positions="last")
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
