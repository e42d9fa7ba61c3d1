# Which arguments of the file server's tools are paths.
tools:
  read_file: {path: {read: path}}
  delete_file: {path: {write: path}}
