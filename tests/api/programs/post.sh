# Posts files with one `curl --http2`. tests/api/test_foreign_http.py explains the arguments.
options=()
while [ $# -gt 0 ]; do
    options+=(--next --http2 --silent --show-error --noproxy '*' --write-out '%{http_code}\n')
    options+=(--header "Content-Type: $2" --data-binary "@$4" --output "$4.reply" "$1")
    [ "$3" = chunked ] && options+=(--header "Transfer-Encoding: chunked")
    shift 4
done
exec curl "${options[@]:1}"
