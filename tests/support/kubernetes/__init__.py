"""A real Kubernetes control plane on loopback (.ci/install-kubernetes), with a stand-in for the kubelet.

To try it by hand, as root: python -m tests.support.kubernetes FOLDER
"""
