"""Calls and arrays, how they are described and checked, and the C++ engine that runs them."""

import pkgutil

# A checkout has no built engine, so it is looked for in the installed package too.
__path__ = pkgutil.extend_path(__path__, __name__)
