# What a job script does around its site's set-up, so that every job of a stage gets the same environment.
#
# Queued scripts source this file and call campaign_start, campaign_before_setup and campaign_after_setup, so
# its path and those names stay. `job_setup.py` writes the calls, and the campaign_* variables that they read.
# It has to work in bash 3.2, and after a set-up line has run `set -eu`.

# Takes back what the submitting job's set-up changed, and hands the result to the supervisor in a pipe.
# `job/setup_undo.py` compares that with the environment after this job's set-up.
campaign_start() {
    local campaign_part campaign_undo=
    for campaign_part in ${!CAMPAIGN_UNDO_@}; do
        campaign_undo+=${!campaign_part}
        unset "$campaign_part"
    done
    eval "$campaign_undo"
    # PBS sets the thread count to the node's CPUs. That is not the user's choice.
    if [ -n "${campaign_cpus_variable:-}" ]; then
        [ "${OMP_NUM_THREADS:-}" != "${!campaign_cpus_variable:-${OMP_NUM_THREADS:-}}" ] || unset OMP_NUM_THREADS
    fi
    exec 197< <(/usr/bin/env -0 &)
    export CAMPAIGN_START_FD=197
}

campaign_before_setup() {
    trap 'campaign_setup_failed "$BASH_COMMAND"' EXIT
    if [ -n "${campaign_threads:-}" ]; then
        export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$campaign_threads}
    fi
    # A job from cron, or under PBS, has not inherited the submitter's module system.
    if ! type module >/dev/null 2>&1 && [ -r "${campaign_modules_home:-/none}/init/bash" ]; then
        . "$campaign_modules_home/init/bash"
    fi
    if [ -n "${campaign_module_path:-}" ]; then
        export MODULEPATH=${MODULEPATH:+$MODULEPATH:}$campaign_module_path
        campaign_drop_repeats MODULEPATH
    fi
    campaign_drop_repeats PATH
    campaign_inherited_modules=${LOADEDMODULES:-}
    campaign_own_python=$(campaign_find_python)
    if [[ $campaign_own_python == "${campaign_python_env:-/none}"/bin/* ]]; then
        campaign_set_python_variables
    fi
    # Any line may define `module` anew, so it is wrapped just before each use. `set -T` takes the trap into sourced
    # files and functions. It does the same to a RETURN trap, which its author does not expect, so it ends at one.
    # Bash sets `$_` to a command's last argument, so passing it on keeps its value.
    set -T
    trap 'case $BASH_COMMAND in trap\ *RETURN*) campaign_stop_tracing "$_" ;;
        *module*) campaign_wrap_module "$_" ;; esac' DEBUG
}

campaign_stop_tracing() {
    set +T
}

campaign_after_setup() {
    campaign_stop_tracing
    if campaign_module_is_wrapped; then
        eval "$campaign_site_module"
    fi
    # A site activates conda's base to finish loading its module. The user's environment goes over that too.
    if [ "${CONDA_DEFAULT_ENV:-}" = base ] && [[ $(campaign_find_python) == "${CONDA_PREFIX:-}"/bin/* ]] &&
        [ "$(campaign_find_python)" != "$campaign_own_python" ]; then
        campaign_activate_python
    fi
}

# The job has no successor yet, so without this the chain would end and nobody would be told.
campaign_setup_failed() {
    local code=$?
    trap - DEBUG ERR
    set +eux
    if [[ $1 == *campaign_status* ]]; then  # the last command was campaign_module's `return`
        echo "job set-up failed: $campaign_problem" >&2
    else
        campaign_is_final=  # the set-up went on after any module that failed
    fi
    # The Python may have gone with its module. The log's last line has to stay the cause, which `status` quotes.
    "${campaign_job[0]}" -P -m campaign.job.failed_setup "${campaign_job[@]:1}" "${campaign_is_final:-}" \
        </dev/null >/dev/null 2>&1
    exit "$code"
}

# Has `module` go through campaign_module. A child shell that inherits only `module` runs the site's own code.
campaign_wrap_module() {
    [ -z "${campaign_in_module:-}" ] || return 0
    local campaign_in_module=yes  # the subshells below run the DEBUG trap too
    if declare -F module >/dev/null && ! campaign_module_is_wrapped; then
        campaign_site_module=$(declare -f module)
        eval 'module() {
            if [ -z "${campaign_in_module:-}" ] && declare -F campaign_module >/dev/null; then
                campaign_module "$@"
            else'"${campaign_site_module#*()}"'
            fi
        }'
    fi
}

campaign_module_is_wrapped() {
    [[ $(declare -f module) == *campaign_module* ]]
}

# Runs a `module` command. It loads pinned versions, and leaves the user's Python and thread count in force.
campaign_module() {
    local campaign_in_module=yes campaign_name campaign_status=0
    local campaign_python campaign_old_threads=${OMP_NUM_THREADS:-}
    campaign_problem= campaign_is_final=
    campaign_python=$(campaign_find_python)
    if [[ ${1:-} =~ ^(load|add)$ && ! " ${*:2}" =~ \ [-+~]|[=@] ]]; then  # plain names, with no options
        for campaign_name in "${@:2}"; do
            campaign_load "$campaign_name" || { campaign_status=$? && break; }
        done
    else
        module "$@" || campaign_status=$?
    fi
    [ -z "$campaign_old_threads" ] || export OMP_NUM_THREADS=$campaign_old_threads
    # If an earlier line has chosen another Python, the submitter's is not wanted.
    if [ "$campaign_python" = "$campaign_own_python" ]; then
        campaign_activate_python
    fi
    : "${campaign_problem:="\`module $*\` failed with exit $campaign_status"}"  # read only if it did
    return "$campaign_status"
}

# Loads the version that the stage has pinned. Until it has one, the submitter's version is only a preference.
campaign_load() {
    local campaign_pinned campaign_preferred campaign_load_status campaign_module_status
    campaign_pinned=$(campaign_pinned_version "$1")
    campaign_preferred=$(campaign_version_among "${campaign_earlier_modules:-}:${campaign_submitter_modules:-}" "$1")
    campaign_try_load "$1" "${campaign_pinned:-$campaign_preferred}"
    if [[ $campaign_load_status != 0 && -z $campaign_pinned && ${campaign_preferred:-$1} != "$1" ]]; then
        echo "$campaign_preferred, which the submitter had loaded, does not load here; loading $1 instead" >&2
        campaign_try_load "$1" ""
    fi
    if [ "$campaign_load_status" = 0 ]; then
        campaign_pin "$1"
    else
        campaign_note_if_replaced "$1" "${campaign_pinned:-$1}" "$campaign_module_status"
    fi
    return "$campaign_load_status"
}

# Loads exactly the version $2, or else the name $1. Sets campaign_load_status to whether that worked, and
# campaign_module_status to what the module system said.
campaign_try_load() {
    local campaign_unloaded=
    campaign_module_status=0
    campaign_unload_inherited "${2:-$1}"
    module load "${2:-$1}" || campaign_module_status=$?
    campaign_load_status=$campaign_module_status
    # Old module systems exit 0 on failure, and Lmod takes 1.2.1 for a 1.2 that has gone.
    if [ "$campaign_load_status" = 0 ] && [ -n "$2" ] && ! campaign_is_loaded "$2"; then
        campaign_load_status=1
    fi
    if [ "$campaign_module_status" != 0 ] && [ -n "$campaign_unloaded" ]; then  # the set-up may go on without it
        module load "$campaign_unloaded" || true
    fi
}

# What the stage's first job got for this name.
campaign_pinned_version() {
    local name version IFS=$' \n'
    if [ -e "$campaign_pins" ]; then
        while read -r name version; do
            [ "$name" != "$1" ] || { echo "$version" && return; }
        done <"$campaign_pins"
    fi
}

campaign_version_among() {
    local version IFS=:
    for version in $1; do
        case $version in "$2" | "${2%/default}"/*) echo "$version" && return ;; esac
    done
}

campaign_pin() {
    local version
    version=$(campaign_version_among "${LOADEDMODULES:-}" "$1")
    if [ -z "$version" ] && [[ $1 == */* && :${LOADEDMODULES:-}: =~ :("$1".[^:]*): ]]; then  # cuda/12 gave 12.4
        version=${BASH_REMATCH[1]}
    fi
    if [ -n "$version" ] && ! grep -qsxF -- "$1 $version" "$campaign_pins"; then
        { mkdir -p "${campaign_pins%/*}" && echo "$1 $version" >>"$campaign_pins"; } ||
            echo "cannot pin the module $1 to $version, so a later job may get another version" >&2
    fi
    touch -c "$campaign_pins" 2>/dev/null  # so that a purge of old files leaves it
}

# A job can inherit a module as loaded although its file has gone since.
campaign_is_loaded() {
    local file IFS=:
    for file in ${_LMFILES_:-}; do
        case $file in */"$1" | */"$1".lua) [ -e "$file" ] || return 1 ;; esac
    done
    [[ :${LOADEDMODULES:-}: == *:"$1":* ]]
}

# Tcl modules do nothing for a module that is loaded, and refuse a second version. Lmod loads it afresh.
# One that the submitter had loaded can stay, since the stored PATH has its folders.
campaign_unload_inherited() {
    local campaign_other campaign_others
    [ -z "${LMOD_CMD:-}" ] || return 0
    IFS=: read -r -a campaign_others <<<"$campaign_inherited_modules"
    for campaign_other in ${campaign_others[@]+"${campaign_others[@]}"}; do
        if [ "$campaign_other" = "$1" ]; then
            [[ :${campaign_submitter_modules:-}: != *:"$1":* ]] || ! campaign_is_loaded "$1" || continue
        elif [[ $campaign_other != "$1"/* && ! ($1 == */[0-9]* && ${campaign_other%/*} == "${1%/*}") ]]; then
            continue
        fi
        if campaign_is_loaded "$campaign_other"; then
            module unload "$campaign_other"
            campaign_unloaded=$campaign_other
        else
            campaign_forget "$campaign_other"
        fi
    done
    return 0
}

# Tcl modules cannot unload a module whose file has gone, so this takes it out of their records.
campaign_forget() {
    local record entry entries kept
    for record in LOADEDMODULES _LMFILES_ ${!__MODULES_LM@} ${!MODULES_LM@}; do
        IFS=: read -r -a entries <<<"${!record:-}"
        kept=
        for entry in ${entries[@]+"${entries[@]}"}; do
            case $entry in "$1" | */"$1" | "$1&"*) ;; *) kept+=:$entry ;; esac
        done
        export "$record=${kept#:}"
    done
}

# Notes that the version $2 has gone and the site has another. If that ends the set-up, the stage fails at once.
# $3 is the module system's status, which is 0 if it took another version for this one.
campaign_note_if_replaced() {
    local campaign_offered campaign_family=${2%/*}
    [[ $2 == */* ]] || return 0
    if campaign_has_file "$2" || { [ "$3" != 0 ] && module is-avail "$2" >/dev/null 2>&1; }; then
        return 0  # the error may pass
    fi
    campaign_offered=$(
        { module unload "$campaign_family"; module load "$campaign_family"; } >/dev/null 2>&1
        campaign_version_among "${LOADEDMODULES:-}" "$campaign_family"
    )
    if [ -n "$campaign_offered" ] && [ "$campaign_offered" != "$2" ]; then
        campaign_is_final=final
        campaign_problem="the stage needs the module $2, which no longer loads; the site now gives"
        campaign_problem+=" $campaign_offered. To take that, write $campaign_offered in place of $1 in \`modules\` or"
        campaign_problem+=" \`setup\`, and run the campaign with --update"
        echo "$campaign_problem" >&2
    fi
}

campaign_has_file() {
    local folder IFS=:
    for folder in ${MODULEPATH:-}; do
        [[ ! -e $folder/$1 && ! -e $folder/$1.lua ]] || return 0
    done
    return 1
}

campaign_find_python() {
    type -P python python3 || true
}

# Puts the submitter's virtual or conda environment first.
campaign_activate_python() {
    if [ -n "${campaign_python_env:-}" ]; then
        PATH=$campaign_python_env/bin:$PATH
        campaign_drop_repeats PATH
        campaign_set_python_variables
    fi
    campaign_own_python=$(campaign_find_python)
}

campaign_set_python_variables() {
    local campaign_script
    if [ -e "$campaign_python_env/pyvenv.cfg" ]; then
        export VIRTUAL_ENV=$campaign_python_env
        unset PYTHONHOME
    elif [ "${CONDA_PREFIX:-}" != "$campaign_python_env" ]; then
        export CONDA_PREFIX=$campaign_python_env CONDA_DEFAULT_ENV=$campaign_python_env
        unset PYTHONHOME
        for campaign_script in "$campaign_python_env"/etc/conda/activate.d/*.sh; do
            [ ! -r "$campaign_script" ] || . "$campaign_script" || true
        done
    fi
}

# In the search path of this name, keeps the first of each folder.
campaign_drop_repeats() {
    local rest=${!1}: kept=:
    while [ -n "$rest" ]; do
        [[ $kept == *:"${rest%%:*}":* ]] || kept+=${rest%%:*}:
        rest=${rest#*:}
    done
    kept=${kept#:}
    printf -v "$1" %s "${kept%:}"
}
