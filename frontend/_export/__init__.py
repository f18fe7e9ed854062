"""`gemmery export`: a catalog as a C and C++ library.

`library/` is copied as it is. It follows the tables that are generated beside it from the catalog's records.
"""
