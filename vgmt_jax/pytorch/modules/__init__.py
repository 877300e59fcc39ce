"""The PyTorch ports of the shipped architectures, and the classes that any port builds on.

An export contains a copy of the code that its port needs. Apart from the registration, which the
copy omits, these modules import only PyTorch, Transformers and each other.
"""
