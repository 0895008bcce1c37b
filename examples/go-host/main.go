// A host in Go that gives each user's chat a sandbox, through sandctl's HTTP API.
//
//	SANDCTL_URL=http://127.0.0.1:8700 SANDCTL_KEY=... go run main.go
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"strings"
)

type Problem struct{ Code, Detail string }

func (p *Problem) Error() string { return p.Code + ": " + p.Detail }

type Manager struct{ URL, Key string }

type Sandbox struct {
	ID, Key, State string
	manager        Manager
}

type Result struct {
	ExitCode       int
	Stdout, Stderr string
}

// open sends a reader as it is, and any other body as JSON.
func (m Manager) open(method, path string, body any) (io.ReadCloser, error) {
	content, isRaw := body.(io.Reader)
	if !isRaw && body != nil {
		text, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		content = bytes.NewReader(text)
	}
	request, err := http.NewRequest(method, m.URL+"/v1/sandboxes"+path, content)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+m.Key)
	if !isRaw {
		request.Header.Set("Content-Type", "application/json")
	}
	answer, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	if answer.StatusCode < 300 {
		return answer.Body, nil
	}
	defer answer.Body.Close()
	problem := &Problem{Code: answer.Status}
	// If the body is not JSON, as from a proxy, the status says what went wrong.
	_ = json.NewDecoder(answer.Body).Decode(problem)
	return nil, problem
}

func (m Manager) call(method, path string, body, result any) error {
	answer, err := m.open(method, path, body)
	if err != nil {
		return err
	}
	defer answer.Close()
	if result == nil {
		return nil
	}
	return json.NewDecoder(answer).Decode(result)
}

func (m Manager) GetOrCreate(user, chat string) (Sandbox, error) {
	box := Sandbox{manager: m}
	err := m.call("POST", "", map[string]string{"user": user, "chat": chat}, &box)
	return box, err
}

func (m Manager) List(user string) ([]Sandbox, error) {
	var found struct{ Sandboxes []Sandbox }
	err := m.call("GET", "?user="+url.QueryEscape(user), nil, &found)
	for at := range found.Sandboxes {
		found.Sandboxes[at].manager = m
	}
	return found.Sandboxes, err
}

func (s Sandbox) Exec(command ...string) (result Result, err error) {
	err = s.manager.call("POST", "/"+s.ID+"/exec", map[string]any{"command": command}, &result)
	return result, err
}

// Stream writes the command's output as it comes, and gives its exit code.
func (s Sandbox) Stream(output io.Writer, command ...string) (int, error) {
	answer, err := s.manager.open("POST", "/"+s.ID+"/stream", map[string]any{"command": command})
	if err != nil {
		return 0, err
	}
	defer answer.Close()
	for lines := json.NewDecoder(answer); ; {
		var line struct {
			Data     []byte
			ExitCode *int
			Error    *Problem
		}
		if err := lines.Decode(&line); err != nil {
			return 0, err
		}
		if line.Error != nil {
			return 0, line.Error
		}
		if line.ExitCode != nil {
			return *line.ExitCode, nil
		}
		if _, err := output.Write(line.Data); err != nil {
			return 0, err
		}
	}
}

func (s Sandbox) WriteFile(path string, content io.Reader) error {
	return s.manager.call("PUT", "/"+s.ID+"/files?path="+url.QueryEscape(path), content, nil)
}

func (s Sandbox) OpenFile(path string) (io.ReadCloser, error) {
	return s.manager.open("GET", "/"+s.ID+"/files?path="+url.QueryEscape(path), nil)
}

// Remove deletes its files too.
func (s Sandbox) Remove() error {
	return s.manager.call("DELETE", "/"+s.ID+"?purge=true", nil, nil)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	manager := Manager{os.Getenv("SANDCTL_URL"), os.Getenv("SANDCTL_KEY")}
	box := must(manager.GetOrCreate("ann", "chat-1"))
	check(box.WriteFile("hello.sh", strings.NewReader("echo hello | tee said.txt")))
	fmt.Print(must(box.Exec("sh", "hello.sh")).Stdout)
	fmt.Println("exit", must(box.Stream(os.Stdout, "seq", "2")))
	said := must(box.OpenFile("said.txt"))
	must(io.Copy(os.Stdout, said))
	check(said.Close())
	for _, one := range must(manager.List("ann")) {
		fmt.Println(one.Key, one.State)
		check(one.Remove())
	}
}
