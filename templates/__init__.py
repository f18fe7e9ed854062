"""All device code: jinja2 kernels and the plain headers they rest on."""
