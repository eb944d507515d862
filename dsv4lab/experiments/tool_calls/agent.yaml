# A coding agent's tools. Several names are close on purpose: wrong expert routing shows as a near miss.
tools:
  read_file:
    about: Read a text file, or a range of its lines. Lines are numbered from 1.
    arguments:
      path: The file, from the project's root.
      first_line?: {type: integer, minimum: 1}
      last_line?: {type: integer, minimum: 1}
  read_files:
    about: Read several whole files in one call.
    arguments:
      paths: {type: array, items: {type: string}, minItems: 2}
  write_file:
    about: Create a file, or replace all that it holds.
    arguments: {path: The file., content: The whole new text.}
  edit_file:
    about: Replace one exact piece of text in a file. It fails unless the text occurs once, or every is set.
    arguments:
      path: The file.
      old_text: The text to find.
      new_text: What to put in its place.
      every?: {type: boolean, description: Replace each occurrence.}
  move_file:
    about: Move or rename a file or folder.
    arguments: {source: The present path., destination: The new path.}
  delete_file:
    about: Delete one file. A folder is refused.
    arguments: {path: The file.}
  list_folder:
    about: List what a folder holds.
    arguments:
      path: The folder.
      depth?: {type: integer, minimum: 1, maximum: 5}
  find_files:
    about: Find files whose names match a glob.
    arguments: {glob: "A pattern such as src/**/*.py.", "under?": The folder to search.}
  search_text:
    about: Search the contents of files with a regular expression.
    arguments:
      pattern: The regular expression.
      under?: The folder to search.
      ignore_case?: {type: boolean}
      show?: {type: string, enum: [lines, files, count]}
  find_symbol:
    about: Ask the language server where a function, class or variable is defined or used.
    arguments:
      name: The symbol.
      want: {type: string, enum: [definition, references]}
  rename_symbol:
    about: Rename a symbol everywhere through the language server.
    arguments: {name: The present name., new_name: The new name.}
  run_command:
    about: Run a shell command and return its output. Use the dedicated tools for files, tests and git.
    arguments:
      command: The command line.
      timeout_s?: {type: integer, minimum: 1, maximum: 3600}
      env?: {type: object, additionalProperties: {type: string}}
  run_tests:
    about: Run the project's tests, or those under one path.
    arguments:
      path?: A test file or folder.
      stop_at_first_failure?: {type: boolean}
  run_linter:
    about: Check the style of some files.
    arguments:
      paths: {type: array, items: {type: string}}
      fix?: {type: boolean}
  git_status:
    about: Show the changed, staged and untracked files.
    arguments: {}
  git_diff:
    about: Show changes against a commit.
    arguments: {"against?": A commit or branch., "path?": Limit it to this path.}
  git_log:
    about: List recent commits.
    arguments:
      count?: {type: integer, minimum: 1}
      path?: Limit it to this path.
  git_commit:
    about: Commit the named files.
    arguments:
      message: The commit message.
      paths: {type: array, items: {type: string}, minItems: 1}
  update_plan:
    about: Replace the list of steps that the user sees.
    arguments:
      steps:
        type: array
        items:
          type: object
          properties:
            title: {type: string}
            state: {type: string, enum: [waiting, active, done]}
          required: [title, state]
          additionalProperties: false
  ask_user:
    about: Put a question to the user, with a few answers to choose from.
    arguments:
      question: The question.
      choices?: {type: array, items: {type: string}, maxItems: 5}
  fetch_page:
    about: Fetch a web page as text.
    arguments: {url: The address.}
  edit_notebook_cell:
    about: Replace, insert or delete one cell of a Jupyter notebook.
    arguments:
      path: The notebook.
      index: {type: integer, minimum: 0}
      action: {type: string, enum: [replace, insert, delete]}
      source?: The cell's new text.

cases:
  lines:
    ask: Show me lines 40 to 60 of src/cache.py.
    call: {read_file: {path: [src/cache.py], first_line: [40], last_line: [60]}}
  edit:
    ask: In setup.cfg, replace every occurrence of the text py310 with py312. Do it without reading the file first.
    call: {edit_file: {path: [setup.cfg], old_text: [py310], new_text: [py312], every: [true]}}
  references:
    ask: Use the language server to find the references to the function evict_block.
    call: {find_symbol: {name: [evict_block], want: [references]}}
  tests:
    ask: Run the tests in tests/test_router.py, and stop at the first failure.
    call: {run_tests: {path: [tests/test_router.py], stop_at_first_failure: [true]}}
  commit:
    ask: Commit a.py and b.py right away, with the message "Fix the cache".
    call: {git_commit: {message: [Fix the cache], paths: [[a.py, b.py], [b.py, a.py]]}}
  plan:
    ask: Set the plan to two steps, "Reproduce", which is done, and "Fix", which is active.
    call: {update_plan: {steps: [[{title: [Reproduce], state: [done]}, {title: [Fix], state: [active]}]]}}
