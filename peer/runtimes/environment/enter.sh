#!/bin/sh
# Gives a job the files that its setup script made, and then runs the job's command.

# Copies what folder $1 has and folder $2 lacks.
copy_missing() {
  for source in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    target=$2/${source##*/}
    if [ -d "$source" ] && [ ! -L "$source" ] && [ -d "$target" ]; then
      copy_missing "$source" "$target"
    elif { [ -e "$source" ] || [ -L "$source" ]; } && [ ! -e "$target" ] && [ ! -L "$target" ]; then
      cp -a "$source" "$target" || exit
    fi
  done
}

(copy_missing "$MESH_ENV/src" "$MESH_WORKDIR" && copy_missing "$MESH_ENV/home" "$HOME") || exit
exec "$@"
