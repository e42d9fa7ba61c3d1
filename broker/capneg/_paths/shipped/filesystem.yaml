# @modelcontextprotocol/server-filesystem
match:
  name: secure-filesystem-server
  tools: [list_allowed_directories, move_file, read_multiple_files]
x-path: &path {relative_to: "tool:list_allowed_directories"}
tools:
  read_file: {path: {<<: *path, read: path}}
  read_text_file: {path: {<<: *path, read: path}}
  read_media_file: {path: {<<: *path, read: path}}
  read_multiple_files: {paths: {<<: *path, read: path, list: true}}
  get_file_info: {path: {<<: *path, read: path}}
  list_directory: {path: {<<: *path, read: path}}
  list_directory_with_sizes: {path: {<<: *path, read: path}, sortBy: text}
  directory_tree:
    path: {<<: *path, read: names, excluding: excludePatterns, excludes_anywhere: true}
  # Up to 2025.8, the server takes the pattern for a part of a name, in any letter case.
  search_files: {path: {<<: *path, read: names, matching: pattern, excluding: excludePatterns}}
  write_file: {path: {<<: *path, write: path, content: content}}
  # It answers with a diff.
  edit_file: {path: {<<: *path, read: path, write: path, edits: edits}}
  create_directory: {path: {<<: *path, write: folder}}
  move_file:
    # What is moved could be read where it lands.
    source: {<<: *path, read: tree, write: tree, follows_links: false}
    destination: {<<: *path, write: tree, from: source, follows_links: false}
  list_allowed_directories: {}
