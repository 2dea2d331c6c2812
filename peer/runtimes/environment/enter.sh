#!/bin/sh
# Gives a job the files that its build made or changed, and then runs the job's command.

# The provider takes a file with this time for no output of the job's. See FROM_BUILD_NS in selection.py.
mark_as_built() {
  TZ=UTC0 find "$1" -exec touch -h -t 198102030405.06 {} + 2>/dev/null || true
}

# The scripts of a virtual environment name its folder, and must now name the job's own copy.
move_virtual_environment() {
  for script in "$2"/bin/*; do
    if [ ! -L "$script" ] && grep -qIF "$1" "$script" 2>/dev/null; then sed -i "s|$1|$2|g" "$script"; fi
  done
}

# Copies what folder $1 has and folder $2 lacks.
copy_missing() {
  for source in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    target=$2/${source##*/}
    if [ -d "$source" ] && [ ! -L "$source" ] && [ -d "$target" ]; then
      copy_missing "$source" "$target"
    elif { [ -e "$source" ] || [ -L "$source" ]; } && [ ! -e "$target" ] && [ ! -L "$target" ]; then
      cp -a "$source" "$target" || exit
      if [ -e "$target/pyvenv.cfg" ]; then
        move_virtual_environment "$source" "$target"
      elif [ "$marks" ]; then
        mark_as_built "$target"
      fi
    fi
  done
}

# A file that differs from the upload was changed by an earlier attempt of the job, and stays.
copy_edited() {
  [ -s "$MESH_ENV/.tools/edited" ] || return 0
  while read -r sum path; do
    target=$MESH_WORKDIR/$path
    if [ -f "$MESH_ENV/src/$path" ] && [ -f "$target" ] && [ "$(md5sum <"$target")" = "$sum  -" ]; then
      cp "$MESH_ENV/src/$path" "$target" && mark_as_built "$target"
    fi
  done <"$MESH_ENV/.tools/edited"
}

(marks=yes && copy_missing "$MESH_ENV/src" "$MESH_WORKDIR" && copy_edited) || exit
(marks= && copy_missing "$MESH_ENV/home" "$HOME") || exit
if [ -d "$MESH_ENV/.tools/site" ]; then
  export PYTHONPATH="$MESH_ENV/.tools/site${PYTHONPATH:+:$PYTHONPATH}"
fi
exec "$@"
