"""DeepFM (Guo et al., 2017), trained by several processes. Start with `__main__.py`."""
