"""An API server that runs inside the test's process.

A request passes through these modules.

1. `cluster` reads it from a socket, and `messages` parses its path, query and body.
2. `api` finds the kind in `kinds` and calls the verb. `discovery` answers the paths that name no resource.
3. `reads` serves a list or a watch. For a write, `patching` and `decoding` build the new object,
   `ownership` updates its managedFields, and `writes` has `validation` and `schema` check it. `scale`
   converts between an object and its scale subresource.
4. `storage` keeps the object, and tells the open watches and the controllers.
5. `controllers` collect garbage, empty namespaces and serve CRDs until they are idle. Then the reply is sent.

One lock, `Store.lock`, guards all state. A stored object is never edited: a write replaces it. So replies
and events can be encoded after the lock is released.
"""
