"""Where KTransformers' scripts import model classes from. Our own models are in `families/`."""

from ktransformers.legacy.models import register_modules

globals().update(register_modules())
