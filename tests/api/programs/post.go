// Posts files with Go's default client. tests/api/test_foreign_http.py explains the arguments.
package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	for args := os.Args[1:]; len(args) > 0; args = args[4:] {
		var body io.Reader = bytes.NewReader(must(os.ReadFile(args[3])))
		if args[2] == "chunked" {
			body = io.MultiReader(body) // hides the length
		}
		response := must(http.Post(args[0], args[1], body))
		reply := must(os.Create(args[3] + ".reply"))
		must(io.Copy(reply, response.Body))
		reply.Close()
		response.Body.Close()
		fmt.Println(response.StatusCode)
	}
}
