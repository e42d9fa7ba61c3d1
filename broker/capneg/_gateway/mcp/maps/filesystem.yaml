# @modelcontextprotocol/server-filesystem
match:
  name: secure-filesystem-server
  tools: [list_allowed_directories, move_file, read_multiple_files]
tools:
  read_file: {path: {read: path}}
  read_text_file: {path: {read: path}}
  read_media_file: {path: {read: path}}
  read_multiple_files: {paths: {read: path, list: true}}
  get_file_info: {path: {read: path}}
  list_directory: {path: {read: path}}
  list_directory_with_sizes: {path: {read: path}}
  directory_tree: {path: {read: tree, follows_links: false}}
  search_files: {path: {read: tree, follows_links: false}}
  write_file: {path: {write: path}}
  # It answers with a diff.
  edit_file: {path: {read: path, write: path}}
  create_directory: {path: {write: path}}
  move_file:
    # What is moved could be read where it lands.
    source: {read: tree, write: tree, follows_links: false}
    destination: {write: tree, from: source, follows_links: false}
  list_allowed_directories: {}
