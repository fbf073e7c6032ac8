// Package verbstest tests verbs providers and the code that runs on them.
//
// [Conformance] checks that a provider keeps the promises of package verbs. [Audit] wraps a
// provider and checks that its user keeps the rules. [Inject] wraps one and makes it fail. The
// wrappers work on any provider, a real one included, and on each other.
package verbstest
