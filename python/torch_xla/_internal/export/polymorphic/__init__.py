"""Makes one module for all the sizes of a program's dynamic dimensions, of lowerings that know only fixed ones."""
