# On a login node, in bash or zsh:  source PATH/TO/activate.sh [DIRECTORY]
#
# Loads the site's modules, and activates a virtual environment that sees the site's torch. The first time, it makes
# the environment (in .venv, or DIRECTORY) and installs dtf in it. DTF_SITE names a profile, or a file like them.
# It needs no Python of its own, since a login node's may be too old for dtf until the modules are loaded.

_dtf_activate() {
    local here=$1 venv=${2:-.venv} profile= candidate pattern names packages
    if [ -f "${DTF_SITE-}" ]; then
        profile=$DTF_SITE
    elif [ -n "${DTF_SITE-}" ] && [ "$DTF_SITE" != none ]; then
        profile=$here/$DTF_SITE.toml
        [ -f "$profile" ] || { echo "dtf: there is no site $DTF_SITE in $here." >&2; return 2; }
    elif [ -z "${DTF_SITE-}" ]; then
        names=$(uname -n; hostname -f 2>/dev/null; echo "${NERSC_HOST-}"; echo "${PBS_JOBID-}" | cut -s -d. -f2-)
        for candidate in "$here"/*.toml; do
            pattern=$(sed -n "s/^hosts = '\(.*\)'\$/\1/p" "$candidate")
            if [ -n "$pattern" ] && echo "$names" | grep -Eq -- "$pattern"; then profile=$candidate; fi
        done
    fi

    if [ -n "$profile" ]; then
        echo "dtf: loading the modules of $profile." >&2
        eval "$(tr -d '\r' <"$profile" | sed -n "/^setup = '''\$/,/^'''\$/p" | sed '1d;$d')"
    else
        echo "dtf: no profile fits this host, so the modules that are loaded now will do." >&2
    fi

    if [ ! -f "$venv/bin/activate" ]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            { echo "dtf: python3 must be 3.10 or later. Load the site's Python or PyTorch module." >&2; return 1; }
        python3 -m venv --system-site-packages "$venv" || return
        # That flag looks past a site's Python that is a virtual environment itself.
        packages='import sysconfig; print(sysconfig.get_path("platlib"))'
        python3 -c "import sysconfig; print('import site; site.addsitedir(%r)' % sysconfig.get_path('platlib'))" \
            >"$("$venv/bin/python" -c "$packages")/site-torch.pth" || return
    fi
    . "$venv/bin/activate" || return

    if [ ! -x "$venv/bin/dtf" ] && [ -f "$here/../../../pyproject.toml" ]; then
        python -m pip install --quiet "$here/../../.." || return
    fi
    python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' ||
        echo "dtf: the site's Python has no torch. Install the build for its GPUs with pip." >&2
    echo "dtf: $venv is active. Next: dtf doctor" >&2
}

if [ -n "${BASH_SOURCE-}" ] && [ "${BASH_SOURCE[0]}" = "$0" ]; then
    echo "dtf: this script changes your shell, so it must be sourced: source $0" >&2
    exit 2
fi
_dtf_activate "$(dirname -- "${BASH_SOURCE[0]:-$0}")" "${1-}"
