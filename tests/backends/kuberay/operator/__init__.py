"""A stand-in for the KubeRay 1.7.0 operator, which makes real pods.

Each rule says where it comes from: a recording in ../recorded, which operator_check.py replays, or the
operator's source at v1.7.0, under ray-operator/controllers/ray.
"""
