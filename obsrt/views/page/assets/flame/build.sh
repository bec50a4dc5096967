#!/bin/sh
# Writes flame.js and LICENSES. It needs Node and npm.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$here/draw.js" .
npm install --prefix . --silent d3-flame-graph@5.0.0 d3-selection@3.0.0 esbuild@0.28.2
npx esbuild draw.js --bundle --minify --format=iife --loader:.css=empty --outfile="$here/flame.js" \
    --banner:js="/* Built from draw.js, d3-flame-graph (Apache-2.0) and d3 (ISC, BSD-3-Clause). See LICENSES in obsrt/views/page/assets/flame. */"
for package in node_modules/d3-* node_modules/internmap; do
    node -p "const p = require('./$package/package.json'); '== ' + p.name + ' ' + p.version + '\n'"
    cat "$package/LICENSE"
    echo
done > "$here/LICENSES"
