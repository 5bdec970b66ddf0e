"""The kernels of `experimental.custom_kernel`: what each takes, its plain form, and how it is split."""
