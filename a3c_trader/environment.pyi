# Type checkers do not follow __path__. The wheel has the module itself here.
from environment import *  # noqa: F403
