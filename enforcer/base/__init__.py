"""What every other layer uses: the public API's types and errors, where things are kept, and messages to the operator.

`Client` imports `types` and `paths`, so those two, and this file, use only the standard library.
"""
