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
  list_directory_with_sizes: {path: {read: path}, sortBy: text}
  directory_tree: {path: {read: tree, follows_links: false}, excludePatterns: text}
  search_files: {path: {read: tree, follows_links: false}, pattern: text, excludePatterns: text}
  write_file: {path: {write: path, content: content}}
  # It answers with a diff.
  edit_file: {path: {read: path, write: path, edits: edits}}
  create_directory: {path: {write: folder}}
  move_file:
    # What is moved could be read where it lands.
    source: {read: tree, write: tree, follows_links: false}
    destination: {write: tree, from: source, follows_links: false}
  list_allowed_directories: {}
