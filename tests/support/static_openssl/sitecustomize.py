"""Makes this Python look as if it had OpenSSL linked in statically, as uv's builds do.

aiofastnet finds the OpenSSL library through the file of `_ssl`. With no file it uses the `ssl` module.
"""

import _ssl

vars(_ssl).pop("__file__", None)
