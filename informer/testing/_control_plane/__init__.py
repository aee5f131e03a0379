"""A real etcd, kube-apiserver and kube-controller-manager on loopback.

`cluster` has the public class, which starts the three `components`. `programs` finds their binaries and runs
them. `installer` and `warden` are scripts that `programs` runs in processes of their own.
"""
