# mcp-server-git. It expands variables in repo_path, and takes a .git folder for the one above it.
# On this machine `runs` decides, and `read` and `write` are for a server on another.
match:
  name: mcp-git
  tools: [git_diff_staged, git_diff_unstaged, git_status]
x-repository: &repository {repository: true, refuse: '(?i)\$|/\.git(/|$)', follows_links: false, relative_to: cwd}
tools:
  git_branch:
    repo_path: {<<: *repository, read: path}
    branch_type: text
    contains: text
    not_contains: text
  git_status: {repo_path: {<<: *repository, runs: status, read: tree}}
  git_diff: {repo_path: {<<: *repository, runs: diff, read: history, revisions: [target]}}
  git_diff_staged: {repo_path: {<<: *repository, runs: diff --cached, read: history}}
  git_diff_unstaged: {repo_path: {<<: *repository, runs: diff, read: history}}
  git_log: {repo_path: {<<: *repository, read: path}, start_timestamp: text, end_timestamp: text}
  git_show: {repo_path: {<<: *repository, runs: show, read: history, revisions: [revision]}}
  git_add:
    repo_path: {<<: *repository, runs: add, read: path}
    files: {write: tree, list: true, base: repo_path, staged: true, follows_links: false}
  git_commit: {repo_path: {<<: *repository, runs: commit, write: path}, message: text}
  git_create_branch:
    repo_path: {<<: *repository, runs: branch, write: path}
    branch_name: text
    base_branch: text
  git_reset: {repo_path: {<<: *repository, runs: reset, write: path}}
  git_checkout: {repo_path: {<<: *repository, runs: checkout, write: history, revisions: [branch_name]}}
