"""From users' NumPy functions to machine code.

`snapshot` copies a function with what it reads; `tracing` runs the copy on symbols and records an
expression `graph`; `derivatives` extends the graph; `lowering` turns any part of it into a native
loop; `verification` compares the result with the function run on numbers.
"""

from statefit.compiler import numpy_functions as numpy_functions  # enters its rules
