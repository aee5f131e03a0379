"""An API server in the process.

A request goes server -> api -> endpoints -> listing, watch or writes -> storage. After each write, and
before its reply leaves, the three controllers (garbage, namespaces, definitions) run until they are idle.

One lock, `Store.lock`, guards all state. A stored object is never edited: a write replaces it, so replies
and events can be encoded after the lock is released.
"""
