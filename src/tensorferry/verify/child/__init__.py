"""The program that runs the original. It needs only the original's runtime and NumPy, on Python 3.8 or later.

It is copied to a scratch folder and run there by the interpreter that has the runtime. tensorferry itself imports only
`array_store`.
"""
