"""The site's cache of images, models, wheels and kernels. It runs everywhere, on Python 3.9's standard library."""
